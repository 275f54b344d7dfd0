isolation: serializable
parameters:
  order_id: int
  sku: int
  amount: decimal
tasks:
  - name: record
    sql: INSERT INTO orders VALUES (:order_id, :sku, :amount)
  - name: reserve
    sql: UPDATE stock SET on_hand = on_hand - 1 WHERE sku = :sku
  - name: book
    sql: INSERT INTO ledger VALUES (:order_id, :amount)
