"""The `macfleet` command and its dashboards."""
