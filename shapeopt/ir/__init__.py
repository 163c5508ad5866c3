"""The intermediate representation: UOps, sizes, views and the rewrite driver."""
