package otlp

import (
	"cmp"
	"context"
	"fmt"
	"net/url"
	"strings"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/controlplane"
	"github.com/sendling/sendling/internal/headeredit"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/format"
)

const maxReply = 64 << 10

// HTTPService is a collector that takes telemetry by POST.
type HTTPService struct {
	service *controlplane.Service
	url     *url.URL
	headers headeredit.Edits
	timeout time.Duration
}

// CompileHTTP returns nil if cfg cannot be used, which it reports at s.
func CompileHTTP(s compile.Scope, dialer *controlplane.Dialer, cfg *corev3.HttpService) *HTTPService {
	h := &HTTPService{timeout: cmp.Or(cfg.GetHttpUri().GetTimeout().AsDuration(), defaultTimeout)}
	format.CheckFormatters(s.Field("formatters"), cfg.GetFormatters())
	h.headers.Add(s.Field("request_headers_to_add"), cfg.GetRequestHeadersToAdd(),
		headeredit.Advice{Reserved: "put the host and the path in http_uri.uri", Framing: "remove it"})
	h.service = dialer.HTTP(s.Field("http_uri").Field("cluster"), cfg.GetHttpUri().GetCluster())
	uri := cfg.GetHttpUri().GetUri()
	if !strings.Contains(uri, "://") {
		uri = "http://" + uri // Envoy takes host/path too.
	}
	var err error
	if h.url, err = url.Parse(uri); err != nil || h.url.Host == "" {
		s.Field("http_uri").Field("uri").Fail("this is not a URL", "write one such as http://collector:4318/v1/logs")
		return nil
	}
	return h
}

// String says where the collector is.
func (h *HTTPService) String() string { return h.service.String() }

// Post sends body, and returns the reply's if the status says that it arrived. It gives up
// at the service's timeout.
func (h *HTTPService) Post(ctx context.Context, contentType string, body []byte) (reply []byte, err error) {
	ctx, cancel := context.WithTimeout(ctx, h.timeout)
	defer cancel()
	req := message.NewRequest(ctx, "POST", h.url.Host, h.url.RequestURI())
	req.Scheme, req.Body, req.ContentLength = h.url.Scheme, message.BytesBody(body), int64(len(body))
	h.headers.Apply(&req.Header, format.Input{Info: req.Info})
	req.Header.Set("content-type", contentType)
	resp, err := h.service.Handler().RoundTrip(req)
	if err != nil {
		return nil, err
	}
	defer resp.Close()
	reply, _ = message.ReadAll(resp.Body, maxReply) // The status alone says whether the data arrived.
	if resp.Status/100 != 2 {
		return nil, fmt.Errorf("the collector answered with status %d", resp.Status)
	}
	return reply, nil
}
