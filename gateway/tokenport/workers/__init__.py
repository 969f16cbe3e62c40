"""What a gateway process needs when it is one of several workers on a port."""
