"""HTTP: each route is a thin translation onto `generation`."""
