# enlist run grid
#
# Edit the package's "transaction" and the three tasks'. The table ends empty when the package is
# "required" and the tasks are "supported" or "required". Otherwise it holds 1 and 3.
description: Three inserts, of which the second fails, under each pair of transaction options.
transaction: required
tasks:
  - name: rebuild
    transaction: not_supported
    sql: |
      DROP TABLE IF EXISTS ssis_grid;
      CREATE TABLE ssis_grid (n int)
  - name: one
    transaction: supported
    sql: INSERT INTO ssis_grid VALUES (1)
  - name: two
    transaction: supported
    after: {one: completion}
    sql: INSERT INTO ssis_grid VALUES ('Two')
  - name: three
    transaction: supported
    after: {two: completion}
    sql: INSERT INTO ssis_grid VALUES (3)
