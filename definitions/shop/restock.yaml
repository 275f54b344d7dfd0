description: Top a product's shelf up to 100.
isolation: read_committed
parameters:
  sku: int
tasks:
  - name: top_up
    sql: UPDATE stock SET on_hand = greatest(on_hand, 100) WHERE sku = :sku
