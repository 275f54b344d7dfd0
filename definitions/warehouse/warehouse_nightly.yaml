description: Fetches a day's exports, loads all four tables or none, and sums the day up.
transaction: not_supported # so each step below commits by itself, and a rerun skips it
parameters:
  day: date
tasks:
  - name: fetch
    foreach: [customers, products, stores, sales]
    as: export
    tasks:
      - name: file
        download: ${env.EXPORTS_URL}/${day}/${export}.csv
        to: incoming/${day}/${export}.csv
        timeout: 10m

  - name: star
    transaction: required
    tasks:
      - name: clear
        sql: |
          DELETE FROM warehouse.sales WHERE sold_on = :day;
          DELETE FROM warehouse.customers;
          DELETE FROM warehouse.products;
          DELETE FROM warehouse.stores
      - name: load
        parallel: true
        tasks:
          - name: customers
            load: incoming/${day}/customers.csv
            table: warehouse.customers
          - name: products
            load: incoming/${day}/products.csv
            table: warehouse.products
          - name: stores
            load: incoming/${day}/stores.csv
            table: warehouse.stores
          - name: sales
            load: incoming/${day}/sales.csv
            table: warehouse.sales
            date_order: dmy # one day's dates may not show it: 03.04.2026
            rejects: warehouse.sales_rejects
            count: sales

  - name: forget_sums
    sql: |
      DELETE FROM warehouse.revenue_by_store WHERE day = :day;
      DELETE FROM warehouse.units_by_product WHERE day = :day
  - name: sums
    parallel: true
    tasks:
      - name: by_store
        copy: |
          SELECT sold_on AS day, store_id, sum(amount) AS revenue
          FROM warehouse.sales WHERE sold_on = :day GROUP BY 1, 2
        table: warehouse.revenue_by_store
      - name: by_product
        copy: |
          SELECT sold_on AS day, sku, sum(quantity) AS units
          FROM warehouse.sales WHERE sold_on = :day GROUP BY 1, 2
        table: warehouse.units_by_product
returns: [sales]
