"""Small text encoders in NumPy, whose products are Foveal's 8-bit kernels."""
