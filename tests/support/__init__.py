"""What the tests share: real parts, gateways, outside references and a scripted engine."""
