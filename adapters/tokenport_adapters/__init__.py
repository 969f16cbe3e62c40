"""Engines for Tokenport.

Public, for adding one, are the names in `__all__` of `protocol`, `capabilities`, `errors`,
`registry` and `updates`. Every other module and name is internal, and may change in any release.
"""

__all__: list[str] = []
