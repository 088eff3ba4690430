// Package httpmanager registers envoy.filters.network.http_connection_manager.
package httpmanager

import (
	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/manager"
	"github.com/sendling/sendling/internal/message"
)

// Extension returns the filter's registration.
func Extension() extension.Extension {
	return extension.Extension{
		Tables:   manager.Tables(),
		Terminal: true,
		NetworkFilter: extension.NewFactory(func(ctx extension.Context, cfg *hcmv3.HttpConnectionManager) message.NetworkFilter {
			return manager.Compile(ctx, cfg)
		}),
	}
}
