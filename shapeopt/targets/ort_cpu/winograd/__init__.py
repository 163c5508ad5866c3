"""Fast convolution by Winograd's method, written in standard operators."""
