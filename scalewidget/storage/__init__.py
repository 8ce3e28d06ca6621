"""Run folders, as `docs/run-format.md` specifies them.

From the bottom up: `folder` knows the files, `stream` their Arrow framing, `rows` and `traces`
what the rows mean. `log` and `save` write; `index` reads one stream, and `stored` a whole run.
`stream` imports pyarrow, so import these modules only when a folder is used.
"""
