"""An OpenAI-compatible gateway: one request means one thing, whichever engine answers.

Public are the names in `__all__` of `tokenport.client`. Every other module and name is internal,
and may change in any release.
"""

__all__: list[str] = []
