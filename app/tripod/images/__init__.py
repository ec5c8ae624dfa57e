"""Decodes image and video files into upright, resized uint8 pixels."""
