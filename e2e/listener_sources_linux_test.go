package e2e

import (
	"fmt"
	"net/http"
	"testing"
)

func TestSocketsTakeAnAdditionalSourceAddress(t *testing.T) {
	t.Parallel()
	up := startUpstream(t, func(w http.ResponseWriter, r *http.Request) { _, _ = fmt.Fprint(w, r.RemoteAddr) }).cluster(h1)
	up.fields = `upstream_bind_config: {source_address: {address: "::1", port_value: 0}, additional_source_addresses: [{address: 127.0.0.8, port_value: 0}]}`
	wantContains(t, "the source", startProxy(t, gateway(listener{}, up)).client(h1).get("/").body, "127.0.0.8:")
}
