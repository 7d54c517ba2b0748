"""A Plan as the text of its files. Pure, apart from reading the templates."""
