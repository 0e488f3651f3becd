"""Operations tables, errors, URLs and the registry. The public names are in `tensorquay`."""
