"""The models, as plain modules. They import only torch, capsroute and msgspec."""
