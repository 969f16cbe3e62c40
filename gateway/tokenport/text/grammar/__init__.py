"""Every constraint on an output, written as one Lark grammar, which all engines take."""
