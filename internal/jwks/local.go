package jwks

import (
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
)

// Local returns the source of a key set that is in the configuration or in a file.
func (c *Cache) Local(s compile.Scope, cfg *corev3.DataSource) *Source {
	source := new(Source)
	if document, ok := compile.DataSource(s, cfg); ok {
		if err := source.replace(document, time.Time{}); err != nil {
			s.Fail(err.Error(), `give a JWKS, {"keys": [...]}, with at least one RSA, EC, Ed25519 or oct signing key`)
		}
	}
	return source
}
