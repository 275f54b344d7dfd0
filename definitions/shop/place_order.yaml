description: Record an order, reserve its stock, and have it invoiced.
isolation: read_committed
retry: {attempts: 10, delays: [1s, 2s, 2s, 5s, 10s, 1m]}
parameters:
  order_id: int
  sku: int
  amount: decimal
  quantity: {type: int, default: 1}
tasks:
  - name: record
    sql: INSERT INTO orders VALUES (:order_id, :sku, :quantity, :amount)
  - name: check_product
    when: "NOT EXISTS (SELECT FROM stock WHERE sku = :sku)"
    reject: The shop sells no product ${sku}.
  - name: reserve
    sql: UPDATE stock SET on_hand = on_hand - :quantity WHERE sku = :sku RETURNING on_hand
    into: [on_hand]
  - name: invoice
    submit: write_invoice
    with: {order_id: $order_id, amount: $amount}
  - name: reorder
    when: ":on_hand < 10"
    submit: restock
    with: {sku: $sku}
returns: [on_hand]
