BEGIN TRANSACTION;
CREATE TABLE turnchain_former_heads (
	name VARCHAR(512) NOT NULL, 
	message VARCHAR(32) NOT NULL
);
CREATE TABLE turnchain_heads (
	name VARCHAR(512) NOT NULL, 
	message VARCHAR(32), 
	updated VARCHAR(32) NOT NULL, 
	PRIMARY KEY (name)
);
INSERT INTO "turnchain_heads" VALUES('chat','dfc2abada64141859f8f247bd79d620d','2027-01-02T15:32:30+00:00');
INSERT INTO "turnchain_heads" VALUES('fork','715fd8a717dd48eaae630a19f97b54e2','2027-01-02T15:32:30+00:00');
CREATE TABLE turnchain_messages (
	id VARCHAR(32) NOT NULL, 
	parent VARCHAR(32), 
	length INTEGER NOT NULL, 
	sha256 VARCHAR(64) NOT NULL, 
	body TEXT NOT NULL, 
	marks TEXT NOT NULL, 
	seal VARCHAR(64) NOT NULL, 
	PRIMARY KEY (id)
);
INSERT INTO "turnchain_messages" VALUES('f0e24c97037549a896ff1c0cce5a0956',NULL,1,'5739f4f8fdb4ba0dbb0d6122da3e559cc071efd624085285e346024e06a0cd50','{"role":"user","content":"Name a color."}','{"pinned":true}','7188474f05c63e0d75525fae444f2f7bf66e54bc3b8c406bc1e069d7b5792938');
INSERT INTO "turnchain_messages" VALUES('715fd8a717dd48eaae630a19f97b54e2','f0e24c97037549a896ff1c0cce5a0956',2,'9405c38603909eb07712acae84a87aa6b312a640b254accab423068b960f2393','{"role":"assistant","content":"Blue."}','{"pinned":true}','e338273d0371f4061c509a47738813810cd5cec074127aa52c8ac1c78ae572c2');
INSERT INTO "turnchain_messages" VALUES('538a60b2ce8b428682fcf9e1ead37e23','715fd8a717dd48eaae630a19f97b54e2',3,'213ba6434f1578e168d0a3c0ae97f6d8358081379e37059d4abae23765fdcb7d','{"role":"user","content":"And a fruit?"}','{}','91d856f5cda973db50d21de594c18212587285b1a13eaedbe6924a35bcc8f36d');
INSERT INTO "turnchain_messages" VALUES('dfc2abada64141859f8f247bd79d620d','538a60b2ce8b428682fcf9e1ead37e23',4,'2d3c5c9c27771a0fc8e4cc40a42d9646b6ed4f99326008f19e58f904ef84eacc','{"role":"assistant","content":"A fruit"}','{"partial":true,"receipt":{"receipt_version":1,"messages_sha256":"9405c38603909eb07712acae84a87aa6b312a640b254accab423068b960f2393","message_count":2,"dropped":[],"inputs":{"question":"4f8c31f20bf08daf759ff9ab6d97a3b090c961c0a3a757e8640bc0ffab83829e"},"adjustments":[],"prompt_sha256":"612cdc5d3afb1768bb679a431c8510f4368766e140743eba7cd6e41a2046d2c1","reply_sha256":"ff814cc16db7e38027c700d8be41746b6a943c342d9f0829fc4799002cebe5c3","model":{"engine":"local","name":"SmolLM2-135M-Instruct-Q8_0.gguf","fingerprint":"xxh3:6010e2ca50c60d3c4fb630c855b7168d","template_sha256":"872be49dbb638044ad01b60388f48d469ff2980e5f0dccdc22ec907db54d0788","runtime":"llama-cpp-python 0.3.38 f63f0e90c0cc"},"sampling":{"max_tokens":2,"temperature":0,"top_k":40,"top_p":0.95,"min_p":0.05,"repeat_penalty":1.0,"repeat_last_n":64,"presence_penalty":0.0,"frequency_penalty":0.0,"stop":[],"logit_bias":{}},"seed":7,"tool_choice":"auto","parallel_tool_calls":true,"date":"2027-01-02","state":"length","input_tokens":51,"cached_tokens":0,"output_tokens":2,"timings":{"first_token_s":0.989436,"total_s":0.998432},"replayable":true}}','70218c14592a8e37b8d61a649af285c689a19657837ca26965dc823cd831c2f4');
CREATE TABLE turnchain_version (
	version INTEGER NOT NULL
);
INSERT INTO "turnchain_version" VALUES(1);
CREATE INDEX ix_turnchain_messages_parent ON turnchain_messages (parent);
CREATE INDEX ix_turnchain_messages_sha256 ON turnchain_messages (sha256);
CREATE INDEX ix_turnchain_heads_message ON turnchain_heads (message);
CREATE INDEX ix_turnchain_former_heads_message ON turnchain_former_heads (message);
CREATE INDEX ix_turnchain_former_heads_name ON turnchain_former_heads (name);
COMMIT;
