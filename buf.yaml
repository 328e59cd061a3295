version: v2
modules:
  - path: proto
  - path: examples/pagepush/proto
lint:
  use: [STANDARD, COMMENT_RPC, COMMENT_SERVICE]
  ignore_only:
    # The explorer forwards these calls to the buffer as they are.
    RPC_REQUEST_RESPONSE_UNIQUE: [proto/tercet/v1/episodes.proto, proto/tercet/v1/explorer.proto, proto/tercet/v1/tables.proto]
breaking:
  use: [FILE]
