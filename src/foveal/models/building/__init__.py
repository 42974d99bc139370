"""Turns a blueprint and named weights into C++ blocks.

The blocks hold addresses and copy nothing. C++ trusts them, so every shape is checked here.
"""
