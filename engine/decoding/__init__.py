"""From sampled tokens to replies: choices, beams, stops, text and constraints."""
