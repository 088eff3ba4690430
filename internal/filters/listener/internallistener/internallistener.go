// Package internallistener is the bootstrap extension that tunes internal listeners.
package internallistener

import (
	internalv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/bootstrap/internal_listener/v3"

	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/support"
)

// Extension registers envoy.bootstrap.internal_listener.
func Extension() extension.Extension {
	return extension.Extension{
		Tables:    []support.Table{support.Honour(&internalv3.InternalListener{}, "buffer_size_kb")},
		Bootstrap: extension.NewFactory(build),
	}
}

func build(ctx extension.Context, cfg *internalv3.InternalListener) extension.Facility {
	if _, twice := extension.Find[extension.InternalBuffer](ctx.Services); twice {
		ctx.Fail("this extension is configured twice", "remove one of the two")
	}
	return extension.InternalBuffer(cfg.GetBufferSizeKb().GetValue()) << 10
}
