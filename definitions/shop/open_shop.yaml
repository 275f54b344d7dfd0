description: Create the shop's tables, and fill its shelves.
tasks:
  - name: create_tables
    # Orders and invoices have no unique key, so a job that ran twice would show.
    sql: |
      CREATE TABLE IF NOT EXISTS stock (
          sku int PRIMARY KEY, product text NOT NULL,
          on_hand int NOT NULL CONSTRAINT in_stock CHECK (on_hand >= 0));
      CREATE TABLE IF NOT EXISTS orders (
          order_id bigint NOT NULL, sku int NOT NULL, quantity int NOT NULL,
          amount numeric(12, 2) NOT NULL);
      CREATE TABLE IF NOT EXISTS invoices (
          order_id bigint NOT NULL, net numeric(12, 2) NOT NULL, tax numeric(12, 2) NOT NULL);
  - name: fill_shelves
    sql: |
      INSERT INTO stock VALUES
          (1, 'Assam', 100), (2, 'Darjeeling', 100), (3, 'Earl Grey', 100), (4, 'Jasmine', 100),
          (5, 'Oolong', 100), (6, 'Rooibos', 100), (7, 'Sencha', 100), (8, 'Chai', 32),
          (9, 'Matcha', 0)
      ON CONFLICT DO NOTHING
