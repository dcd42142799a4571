"""The ways to fill a map. Each is a `Method`, whose results `Fill` puts into the user's form."""
