"""In-place editing of JSON, TOML and YAML files that preserves other settings and comments."""
