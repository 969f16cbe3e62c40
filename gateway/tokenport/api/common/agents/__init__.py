"""What the Responses and Messages APIs share, since both make a turn of several typed parts."""
