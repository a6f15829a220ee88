"""Random changes to images in training: crops, flips, colours and views."""
