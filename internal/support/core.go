package support

import (
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	metadatav3 "github.com/envoyproxy/go-control-plane/envoy/type/metadata/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"
)

// CoreTables covers the small messages that many compilers share.
func CoreTables() []Table {
	return []Table{
		Honour(&corev3.Address{}, "socket_address", "pipe", "envoy_internal_address"),
		Honour(&corev3.EnvoyInternalAddress{}, "server_listener_name", "endpoint_id"),
		Honour(&corev3.SocketAddress{}, "address", "port_value", "ipv4_compat", "protocol"),
		Honour(&corev3.Pipe{}, "path", "mode"),
		Honour(&corev3.SocketOption{}, "description", "level", "name", "int_value", "buf_value", "state", "type", "ip_version"),
		Honour(&corev3.SocketOption_SocketType{}, "stream", "datagram"),
		Honour(&corev3.SocketOption_SocketType_Stream{}),
		Honour(&corev3.SocketOption_SocketType_Datagram{}),
		Honour(&corev3.Metadata{}, "filter_metadata").Harmless("only an endpoint's proxy address and PROXY protocol TLVs are read", "typed_filter_metadata"),
		Honour(&metadatav3.MetadataKey{}, "key", "path"),
		Honour(&metadatav3.MetadataKey_PathSegment{}, "key", "index"),
		Honour(&metadatav3.MetadataKind{}, "request", "route", "cluster", "host"),
		Honour(&metadatav3.MetadataKind_Request{}),
		Honour(&metadatav3.MetadataKind_Route{}),
		Honour(&metadatav3.MetadataKind_Cluster{}),
		Honour(&metadatav3.MetadataKind_Host{}),
		Honour(&corev3.CidrRange{}, "address_prefix", "prefix_len"),
		Honour(&corev3.DataSource{}, "filename", "inline_bytes", "inline_string", "environment_variable").
			Harmless("a secret's files are always watched; other files are read once", "watched_directory"),
		Honour(&corev3.WatchedDirectory{}, "path"),
		Honour(&corev3.TypedExtensionConfig{}, "name", "typed_config"),
		Honour(&corev3.HeaderValue{}, "key", "value"),
		Honour(&corev3.HttpUri{}, "uri", "cluster", "timeout"),
		Honour(&corev3.RetryPolicy{}, "retry_back_off", "num_retries", "retry_on"),
		Honour(&corev3.BackoffStrategy{}, "base_interval", "max_interval"),
		Honour(&corev3.Locality{}, "region", "zone", "sub_zone"),
		// Read these through package runtimekeys, so that their keys act.
		Honour(&corev3.RuntimeUInt32{}, "default_value", "runtime_key"),
		Honour(&corev3.RuntimeDouble{}, "default_value", "runtime_key"),
		Honour(&corev3.RuntimeFractionalPercent{}, "default_value", "runtime_key"),
		Honour(&corev3.RuntimeFeatureFlag{}, "default_value", "runtime_key"),
		Honour(&corev3.RuntimePercent{}, "default_value", "runtime_key"),
		Honour(&typev3.HttpStatus{}, "code"),
		Honour(&typev3.Percent{}, "value"),
		Honour(&typev3.FractionalPercent{}, "numerator", "denominator"),
		Honour(&typev3.Int64Range{}, "start", "end"),
	}
}
