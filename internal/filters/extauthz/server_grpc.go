package extauthz

import (
	"context"
	"math/rand/v2"
	"strconv"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	authv3 "github.com/envoyproxy/go-control-plane/envoy/service/auth/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/structpb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sendling/sendling/internal/callout"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/mutation"
	"github.com/sendling/sendling/internal/route"
)

// grpcServer speaks envoy.service.auth.v3.Authorization.
type grpcServer struct {
	conn    *callout.GRPC
	timeout time.Duration
}

func compileGRPCServer(ctx extension.Context, cfg *corev3.GrpcService) *grpcServer {
	return &grpcServer{callout.CompileGRPC(ctx, cfg), compile.Duration(cfg.GetTimeout(), defaultTimeout)}
}

func (s *grpcServer) check(q *question) *decision {
	info := q.req.Info
	attributes := q.peers.describe(info.Conn)
	attributes.Source.Service = callout.Text(q.req.Header.Get("x-envoy-downstream-service-cluster"))
	attributes.Request = &authv3.AttributeContext_Request{Time: timestamppb.New(info.Start), Http: describeRequest(q)}
	attributes.ContextExtensions = q.extensions
	attributes.MetadataContext = callout.Metadata(q.namespaces, info.Metadata, info.Conn.Metadata)
	var ofRoute map[string]*structpb.Struct
	if info.Route != nil {
		ofRoute = info.Route.Metadata()
	}
	attributes.RouteMetadataContext = callout.Metadata(q.routeNamespaces, ofRoute)
	return s.ask(s.conn.Context(q.req.Context(), q.req, nil), attributes)
}

func describeRequest(q *question) *authv3.AttributeContext_HttpRequest {
	req := q.req
	http := &authv3.AttributeContext_HttpRequest{
		Id:       strconv.FormatUint(rand.Uint64(), 10),
		Method:   callout.Text(req.Method),
		Path:     callout.Text(req.Path),
		Host:     callout.Text(req.Authority),
		Scheme:   route.Scheme(req),
		Size:     req.Info.BytesReceived.Load(),
		Protocol: req.Info.Protocol.String(),
	}
	var add func(name, value string)
	if q.rawHeaders {
		http.HeaderMap = new(corev3.HeaderMap)
		add = func(name, value string) {
			http.HeaderMap.Headers = append(http.HeaderMap.Headers, &corev3.HeaderValue{Key: name, RawValue: []byte(value)})
		}
	} else {
		http.Headers = make(map[string]string, req.Header.Len()+5)
		add = func(name, value string) {
			if earlier, repeated := http.Headers[name]; repeated {
				http.Headers[name] = earlier + "," + callout.Text(value)
			} else {
				http.Headers[name] = callout.Text(value)
			}
		}
	}
	for name, value := range q.forwarding.Request(req) {
		if name != partialBodyHeader {
			add(name, value)
		}
	}
	if q.body != nil {
		add(partialBodyHeader, strconv.FormatBool(q.body.partial))
		if q.body.asBytes {
			http.RawBody = q.body.data
		} else {
			http.Body = callout.Text(string(q.body.data))
		}
	}
	return http
}

func (s *grpcServer) ask(ctx context.Context, attributes *authv3.AttributeContext) *decision {
	ctx, cancel := callout.Within(ctx, s.timeout)
	defer cancel()
	answer, err := authv3.NewAuthorizationClient(s.conn).Check(ctx, &authv3.CheckRequest{Attributes: attributes})
	if err != nil {
		return &decision{cause: err}
	}
	d := &decision{metadata: answer.GetDynamicMetadata().GetFields()}
	switch {
	case answer.GetErrorResponse() != nil:
		d.readReply(failed, answer.GetErrorResponse())
	case codes.Code(answer.GetStatus().GetCode()) != codes.OK:
		d.readReply(denied, answer.GetDeniedResponse())
	default:
		d.readConsent(answer.GetOkResponse())
	}
	return d
}

func (d *decision) readReply(v verdict, reply *authv3.DeniedHttpResponse) {
	d.verdict, d.status, d.body = v, int(reply.GetStatus().GetCode()), reply.GetBody()
	for _, option := range reply.GetHeaders() {
		d.headers = append(d.headers, mutation.FromOption(option, mutation.Add, mutation.Add))
	}
}

func (d *decision) readConsent(ok *authv3.OkHttpResponse) {
	d.verdict, d.setQuery, d.removeQuery = allowed, ok.GetQueryParametersToSet(), ok.GetQueryParametersToRemove()
	if older := ok.GetDynamicMetadata(); older != nil {
		d.metadata = older.GetFields()
	}
	for _, option := range ok.GetHeaders() {
		d.requestChanges = append(d.requestChanges, mutation.FromOption(option, mutation.Extend, mutation.Set))
	}
	for _, name := range ok.GetHeadersToRemove() {
		d.remove(name)
	}
	for _, option := range ok.GetResponseHeadersToAdd() {
		d.responseChanges = append(d.responseChanges, mutation.FromOption(option, mutation.Add, mutation.Add))
	}
}
