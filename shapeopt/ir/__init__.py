"""The intermediate representation: UOps, sizes, views and the operator table."""
