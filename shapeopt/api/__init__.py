"""The functions that `shapeopt` exports, and the steps that they take."""
