"""Grammars that repair a wrong reply and never change a right one.

A grammar holds a reply to its shape: markup, keys, types, choices and numbers of items. It never enforces a pattern, a
format, a range or a length, because a value that the model has begun would be bent into another one ("14 Feb" into
1402-02-06). Those are validated afterwards.
"""
