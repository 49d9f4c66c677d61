"""The stored format of files and batches. A change to it is one more migration."""

from headrace.app.storage.database import Format

_VERSION_1 = """
CREATE TABLE files (  -- the content is in files/ID
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    filename TEXT NOT NULL,
    purpose TEXT NOT NULL,
    bytes INTEGER NOT NULL,
    created_at INTEGER NOT NULL,
    expires_at INTEGER NOT NULL
);
CREATE INDEX files_by_tenant ON files (tenant, id);

CREATE TABLE batches (
    id TEXT PRIMARY KEY,
    tenant TEXT NOT NULL,
    input_file_id TEXT NOT NULL,
    output_lifetime INTEGER NOT NULL,
    ended_at INTEGER,
    document TEXT NOT NULL  -- OpenAI's batch object, less what is in tallies
);
CREATE INDEX batches_by_tenant ON batches (tenant, id);

CREATE TABLE tallies (
    batch TEXT PRIMARY KEY,
    scanned INTEGER NOT NULL DEFAULT 0,  -- whether all of its lines are in
    total INTEGER NOT NULL DEFAULT 0,
    completed INTEGER NOT NULL DEFAULT 0,
    failed INTEGER NOT NULL DEFAULT 0,
    bytes INTEGER NOT NULL DEFAULT 0,  -- of its lines and answers
    input_tokens INTEGER NOT NULL DEFAULT 0,
    cached_tokens INTEGER NOT NULL DEFAULT 0,
    output_tokens INTEGER NOT NULL DEFAULT 0,
    reasoning_tokens INTEGER NOT NULL DEFAULT 0
);

CREATE TABLE lines (
    batch TEXT NOT NULL,
    number INTEGER NOT NULL,
    offset INTEGER NOT NULL,
    length INTEGER NOT NULL,
    custom_id TEXT,
    prefix BLOB NOT NULL,
    PRIMARY KEY (batch, number)
) WITHOUT ROWID;
CREATE INDEX lines_by_prefix ON lines (batch, prefix, number);

CREATE TABLE answers (
    batch TEXT NOT NULL,
    number INTEGER NOT NULL,
    ok INTEGER NOT NULL,
    record BLOB NOT NULL,
    PRIMARY KEY (batch, number)
)
"""

# Version 1 did not record which adapters a batch had, so any name that it lacks may be one.
ANY_ADAPTER = ","  # no adapter can have this name
EXPECT_ANY_ADAPTER = f"""
INSERT INTO weights SELECT id, '{ANY_ADAPTER}', NULL FROM batches
WHERE ended_at IS NULL AND id NOT IN (SELECT batch FROM weights)
"""

_VERSION_2 = f"""
CREATE TABLE weights (  -- the models and adapters that an unfinished batch has been offered
    batch TEXT NOT NULL,
    name TEXT NOT NULL,
    digest TEXT,  -- of its weights, once it has been given a line
    PRIMARY KEY (batch, name)
);
{EXPECT_ANY_ADAPTER}
"""

FORMAT = Format("batches.sqlite3", (_VERSION_1, _VERSION_2))
