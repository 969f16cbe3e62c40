"""Everything between text and token ids. It is synchronous, and knows no engine."""
