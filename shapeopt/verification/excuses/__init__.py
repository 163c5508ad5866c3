"""What the original explains of a difference: its noise, a flipped decision, an empty tensor."""
