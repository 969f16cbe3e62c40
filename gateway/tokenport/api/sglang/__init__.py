"""SGLang's routes: /generate, /abort_request, and the control routes of trainers."""
