"""All that patches torch or uses its private API, each use with its reason.

An upgrade of torch should break this package and no other.
"""
