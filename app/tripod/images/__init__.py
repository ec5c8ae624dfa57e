"""From encoded bytes to upright, resized uint8 pixels."""
