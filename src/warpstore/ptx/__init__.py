"""Parsing PTX text into a typed syntax tree, transforming the tree, and printing it again."""
