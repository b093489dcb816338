"""`fd.show`: states become rows, rows become a tree, and the tree is drawn as a page or for a terminal."""
