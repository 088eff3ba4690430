package format

import (
	"strconv"

	"google.golang.org/genproto/googleapis/rpc/code"
	"google.golang.org/grpc/codes"

	"github.com/sendling/sendling/internal/message"
)

func compileGRPCStatus(c call) reader {
	var name func(status int64) string
	switch c.argument {
	case "", "CAMEL_STRING":
		name = func(status int64) string { return codes.Code(status).String() }
	case "SNAKE_STRING":
		name = func(status int64) string { return code.Code(status).String() }
	case "NUMBER":
		return grpcStatusNumber
	default:
		c.fail("has an unknown argument", "write CAMEL_STRING, SNAKE_STRING or NUMBER")
		return nil
	}
	return func(in Input) value {
		v := grpcStatusNumber(in)
		if v.kind == missingKind || v.number > int64(codes.Unauthenticated) {
			return v
		}
		return text(name(v.number))
	}
}

// grpcStatusNumber is the status that a gRPC client would have seen.
func grpcStatusNumber(in Input) value {
	if in.Request == nil || in.Response == nil || !in.Request.IsGRPC() {
		return value{}
	}
	status, _ := in.GRPCStatus()
	return number(status)
}

// GRPCStatus returns the response's grpc-status, or else the one that its HTTP status stands for.
func (in Input) GRPCStatus() (status int64, known bool) {
	if in.Response == nil {
		return 0, false
	}
	for _, header := range [...]*message.Header{in.Trailer, &in.Response.Header} {
		if header == nil || !header.Has("grpc-status") {
			continue
		}
		if status, err := strconv.ParseUint(header.Get("grpc-status"), 10, 32); err == nil {
			return int64(status), true
		}
	}
	return int64(message.GRPCStatusFor(in.Response.Status)), true
}
