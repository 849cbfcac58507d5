"""Tar and zip files, read in place. Tasks reach them through `common.formats.folders`.

`listing` says what one archive holds, `layout` how several make one folder, `index` keeps the
result, and `reading` fetches a member's bytes. Nothing here writes a member to disk.
"""
