package filters

import (
	"github.com/sendling/sendling/filters/http/admissioncontrol"
	"github.com/sendling/sendling/filters/http/apikeyauth"
	"github.com/sendling/sendling/filters/http/bandwidthlimit"
	"github.com/sendling/sendling/filters/http/basicauth"
	"github.com/sendling/sendling/filters/http/buffer"
	"github.com/sendling/sendling/filters/http/compression"
	"github.com/sendling/sendling/filters/http/fault"
	"github.com/sendling/sendling/filters/http/grpc"
	"github.com/sendling/sendling/filters/http/headermutation"
	"github.com/sendling/sendling/filters/http/headertometadata"
	"github.com/sendling/sendling/filters/http/setmetadata"
	"github.com/sendling/sendling/filters/ratelimit"
	"github.com/sendling/sendling/internal/extension"
)

func trafficList() []extension.Extension {
	return []extension.Extension{
		admissioncontrol.Extension(),
		apikeyauth.Extension(),
		bandwidthlimit.Extension(),
		basicauth.Extension(),
		buffer.Extension(),
		fault.Extension(),
		headermutation.Extension(),
		headertometadata.Extension(),
		setmetadata.Extension(),
		compression.Compressor(),
		compression.Decompressor(),
		grpc.HTTP1Bridge(),
		grpc.Stats(),
		grpc.Web(),
		ratelimit.Global(),
		ratelimit.Local(),
		ratelimit.Network(),
	}
}
