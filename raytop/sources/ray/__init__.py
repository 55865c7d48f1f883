"""Ray's dashboard and metrics ports. Ray's field names do not leave this package."""
