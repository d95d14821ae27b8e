"""The most that a user's file may hold. Past these, reading stops before it can exhaust the machine."""

COLUMNS = 100_000
ROW_BYTES = 8 << 20  # of a text file
CELL_BYTES = 1 << 20
VECTOR_WIDTH = 16_384
IDS_IN_A_CELL = 65_536
WORKBOOK_BYTES = 512 << 20  # unpacked
WORKBOOK_CELLS = 50_000_000  # in the rectangle that a sheet's cells span

YAML_BYTES = 1 << 20
YAML_DEPTH = 20
YAML_VALUES = 300_000  # with each alias written out
INCLUDED_FILES = 100
