"""Pages and figures for people: the report and the explanations."""
