# enlist run four_updates
#
# As written, no price changes. With "transaction: supported" the first two updates stay.
# Either way the fourth never runs.
description: Four updates, of which the third divides by zero.
transaction: required
tasks:
  - name: rebuild
    transaction: not_supported
    sql: |
      DROP TABLE IF EXISTS ssis_prices;
      CREATE TABLE ssis_prices AS SELECT generate_series(1, 4) AS id, 10 AS price
  - name: first
    sql: UPDATE ssis_prices SET price = price * 2 WHERE id = 1
  - name: second
    sql: UPDATE ssis_prices SET price = price * 2 WHERE id = 2
  - name: third
    sql: UPDATE ssis_prices SET price = price / 0 WHERE id = 3
  - name: fourth
    sql: UPDATE ssis_prices SET price = price * 2 WHERE id = 4
