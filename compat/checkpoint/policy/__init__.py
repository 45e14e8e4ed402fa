"""The numbers and word lists that the converter decides by, in one place for review.

`limits` bounds what an untrusted file may ask for. `assumptions` has what is taken for granted about names and sizes.
"""
