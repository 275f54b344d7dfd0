description: Creates the star schema that warehouse_nightly fills.
tasks:
  - name: tables
    sql: |
      CREATE SCHEMA IF NOT EXISTS warehouse;
      CREATE TABLE IF NOT EXISTS warehouse.customers (
          customer_id int PRIMARY KEY, name text NOT NULL, city text, customer_since date);
      CREATE TABLE IF NOT EXISTS warehouse.products (
          sku text PRIMARY KEY, name text NOT NULL, list_price numeric(12, 2));
      CREATE TABLE IF NOT EXISTS warehouse.stores (store_id int PRIMARY KEY, name text NOT NULL);
      -- The keys are checked at commit, so the four tables may load in any order.
      CREATE TABLE IF NOT EXISTS warehouse.sales (
          sale_id bigint PRIMARY KEY,
          sold_on date NOT NULL,
          customer_id int NOT NULL REFERENCES warehouse.customers INITIALLY DEFERRED,
          sku text NOT NULL REFERENCES warehouse.products INITIALLY DEFERRED,
          store_id int NOT NULL REFERENCES warehouse.stores INITIALLY DEFERRED,
          quantity int NOT NULL,
          amount numeric(12, 2) NOT NULL);
      CREATE TABLE IF NOT EXISTS warehouse.revenue_by_store (
          day date, store_id int, revenue numeric(14, 2), PRIMARY KEY (day, store_id));
      CREATE TABLE IF NOT EXISTS warehouse.units_by_product (
          day date, sku text, units bigint, PRIMARY KEY (day, sku));
