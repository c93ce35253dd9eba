"""The WovenAnchor Matcher network and its weights.

Feature maps are channels-last: (batch, row, column, channel). A cell is one position of the 1/8-resolution map.
The attribute names of modules are the tensor names of the authors' checkpoint and must not change.
"""
